// Device printf. Held back until the next barrier, so that warps print in order however they ran.
#pragma once

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "state.h"

struct Output {
    FILE* stream;
    char* text;
    size_t size;
};

static Output outputs[MAX_THREADS / WARP];
static bool output_pending;

EXPORT int __ck_printf(const char* format, ...) {
    Output& output = outputs[number_of(current) / WARP];
    if (!output.stream) output.stream = open_memstream(&output.text, &output.size);
    if (!output.stream) return -1;
    output_pending = true;
    va_list arguments;
    va_start(arguments, format);
    const int written = vfprintf(output.stream, format, arguments);
    va_end(arguments);
    return written;
}

static void flush_output() {
    if (!output_pending) return;
    for (Output& output : outputs) {
        if (!output.stream) continue;
        fclose(output.stream);
        fwrite(output.text, 1, output.size, stdout);
        free(output.text);
        output = {};
    }
    fflush(stdout);
    output_pending = false;
}
