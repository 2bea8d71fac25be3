/* run THREADS BATCH INPUTS SIZE...: inputs from standard input, and outputs to standard output.
   Each buffer ends at a page that cannot be touched. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "model.h"

static float *guarded(size_t bytes) {
    size_t page = sysconf(_SC_PAGESIZE), room = (bytes + page - 1) / page * page;
    char *start = mmap(NULL, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start + room, page, PROT_NONE);
    return memset(start + room - bytes, 0xff, bytes);
}

int main(int argc, char **argv) {
    int threads = atoi(argv[1]), batch = atoi(argv[2]), inputs = atoi(argv[3]), count = argc - 4;
    float *buffers[count];
    size_t bytes[count];
    for (int i = 0; i < count; i++) {
        bytes[i] = sizeof(float) * batch * atol(argv[4 + i]);
        buffers[i] = guarded(bytes[i]);
        if (i < inputs && !fread(buffers[i], bytes[i], 1, stdin)) return 2;
    }
    model *m;
    const char *error = model_create(&m, threads);
    if (!error) error = model_run(m, batch, (const float *const *)buffers, buffers + inputs);
    model_destroy(m);
    /* Kernels are tested on values that they must clamp, and their outputs are still written. */
    if (error && !strstr(error, "outside the ranges")) return fputs(error, stderr), 1;
    for (int i = inputs; i < count; i++) fwrite(buffers[i], bytes[i], 1, stdout);
    return 0;
}
