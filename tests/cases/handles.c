/* handles CASE [ARGUMENT]: one test of a handle's life. Link it with --wrap for each __wrap_ below. */
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "model.h"

#define BATCH 3
static float image[BATCH * MODEL_INPUT_0_SIZE], expected[BATCH * MODEL_OUTPUT_0_SIZE];
static const float *inputs[] = {image};

static _Atomic int mappings, mappings_left = -1, started, threads_left = -1, asleep;
static const char *process = "/proc/self";
static int processors;
static model *interrupted;
static const char *interruption;

void *__real_mmap(void *, size_t, int, int, int, off_t);
void *__wrap_mmap(void *at, size_t size, int access, int flags, int file, off_t offset) {
    mappings++;
    return mappings_left-- ? __real_mmap(at, size, access, flags, file, offset) : MAP_FAILED;
}

int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *how, void *(*f)(void *), void *x) {
    if (!threads_left--) return EAGAIN;
    started++;
    return __real_pthread_create(thread, how, f, x);
}

int __real_pthread_join(pthread_t, void **);
int __wrap_pthread_join(pthread_t thread, void **result) {
    started--;
    return __real_pthread_join(thread, result);
}

int __real_sem_wait(sem_t *);
int __wrap_sem_wait(sem_t *semaphore) {
    asleep++;
    int result = __real_sem_wait(semaphore);
    asleep--;
    return result;
}

int __real_sem_post(sem_t *);
int __wrap_sem_post(sem_t *semaphore) {
    if (interrupted) interruption = model_run(interrupted, 1, inputs, (float *[]){expected});
    return __real_sem_post(semaphore);
}

FILE *__real_fopen(const char *, const char *);
FILE *__wrap_fopen(const char *path, const char *mode) {
    char moved[4096];
    if (strncmp(path, "/proc/self/", 11)) return __real_fopen(path, mode);
    snprintf(moved, sizeof moved, "%s/%s", process, path + 11);
    return __real_fopen(moved, mode);
}

int __real_sched_getaffinity(pid_t, size_t, cpu_set_t *);
int __wrap_sched_getaffinity(pid_t pid, size_t size, cpu_set_t *set) {
    if (!processors) return __real_sched_getaffinity(pid, size, set);
    memset(set, 0, size);
    for (int i = 0; i < processors; i++) CPU_SET(50 * i, set);
    return 0;
}

static model *created(int threads) {
    model *m;
    assert(!model_create(&m, threads));
    return m;
}

static void *repeat(model *m, int calls) {
    float result[BATCH * MODEL_OUTPUT_0_SIZE];
    for (int i = 0; i < calls; i++) {
        int batch = 1 + i % BATCH;
        assert(!model_run(m, batch, inputs, (float *[]){result}));
        assert(!memcmp(result, expected, sizeof(float) * batch * MODEL_OUTPUT_0_SIZE));
    }
    return m;
}

static void *serve(void *unused) {
    model_destroy(repeat(created(2), 200));
    return unused;
}

static long virtual_pages(void) {
    long pages;
    FILE *file = fopen("/proc/self/statm", "r");
    assert(fscanf(file, "%ld", &pages) == 1);
    fclose(file);
    return pages;
}

static int open_files(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static void refusals(void) {
    model *m = created(2), *other = m;
    float result[BATCH * MODEL_OUTPUT_0_SIZE], *outputs[] = {result};
    puts(model_create(NULL, 1));
    puts(model_create(&other, -1));
    assert(!other);
    puts(model_create(&other, 1025));
    puts(model_run(NULL, 1, inputs, outputs));
    puts(model_run(m, 0, inputs, outputs));
    puts(model_run(m, -1, inputs, outputs));
    puts(model_run(m, 1, NULL, outputs));
    puts(model_run(m, 1, inputs, NULL));
    puts(model_run(m, 1, (const float *[]){NULL}, outputs));
    puts(model_run(m, 1, inputs, (float *[]){NULL}));
    puts(model_run(m, 2, inputs, (float *[]){image + 2 * MODEL_INPUT_0_SIZE - 1}));
    interrupted = m;
    repeat(m, 1);
    interrupted = NULL;
    puts(interruption);
    mappings_left = 0;
    puts(model_create(&other, 1));
    threads_left = 2;
    puts(model_create(&other, 5));
    assert(!other && started == 1);
    model_destroy(NULL);
    model_destroy(repeat(m, 3));
}

static void leaks(int cycles) {
    model_destroy(created(0));
    model_destroy(repeat(created(3), 1)); /* the C library keeps the threads' stacks */
    long pages = virtual_pages();
    int files = open_files();
    model *m = created(2);
    int before = mappings;
    repeat(m, 10 * cycles);
    assert(mappings == before);
    model_destroy(m);
    for (int i = 0; i < cycles; i++) model_destroy(repeat(created(i % 4), 1));
    assert(cycles < 100 || virtual_pages() == pages); /* a short run is valgrind's, which grows */
    assert(open_files() == files && !started);
}

int main(int argc, char **argv) {
    alarm(300);
    for (int i = 0; i < BATCH * MODEL_INPUT_0_SIZE; i++) image[i] = i % 23 / 10.0f - 1;
    model *m = created(1);
    assert(!model_run(m, BATCH, inputs, (float *[]){expected}));
    model_destroy(m);

    if (!strcmp(argv[1], "refusals")) {
        refusals();
    } else if (!strcmp(argv[1], "leaks")) {
        leaks(atoi(argv[2]));
    } else if (!strcmp(argv[1], "side_by_side")) {
        pthread_t threads[3];
        for (int i = 0; i < 3; i++) pthread_create(threads + i, NULL, serve, NULL);
        for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
    } else if (!strcmp(argv[1], "sleep")) {
        m = repeat(created(3), 2);
        while (asleep < 2) usleep(1000);
        model_destroy(repeat(m, 2));
    } else if (!strcmp(argv[1], "fork")) {
        int status;
        m = repeat(created(3), 2);
        if (!fork()) {
            alarm(60);
            model_destroy(repeat(m, 3));
            return serve(NULL), 0;
        }
        wait(&status);
        assert(!status);
        model_destroy(repeat(m, 2));
    } else {
        assert(!strcmp(argv[1], "threads") && argc == 3);
        process = argv[2], processors = 6;
        m = created(0);
        printf("%d", started + 1);
        model_destroy(m);
    }
    return 0;
}
