/* serve THREADS: prints a line at an export's first result, and stays until its input ends. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static float image[MODEL_INPUT_0_SIZE], result[MODEL_OUTPUT_0_SIZE];

int main(int argc, char **argv) {
    for (int i = 0; i < MODEL_INPUT_0_SIZE; i++) image[i] = 1;
    model *m;
    const char *error = model_create(&m, argc > 1 ? atoi(argv[1]) : 0);
    if (!error) error = model_run(m, 1, (const float *[]){image}, (float *[]){result});
    if (error) return fprintf(stderr, "%s\n", error), 1;
    puts("ready");
    fflush(stdout);
    getchar();
    model_destroy(m);
}
