/* The driver, with a library in which the allocation of the number FAIL_AT fails. It reports that on stderr. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>

static int fails(void) {
    static int count;
    int now = __atomic_add_fetch(&count, 1, __ATOMIC_RELAXED) == atoi(getenv("FAIL_AT"));
    if (now) fputs("an allocation has failed\n", stderr);
    return now;
}

#define malloc(size) (fails() ? NULL : malloc(size))
#define calloc(count, size) (fails() ? NULL : calloc(count, size))
#define realloc(old, size) (fails() ? NULL : realloc(old, size))
#include "../peerloom.c"
#include "driver.c"
