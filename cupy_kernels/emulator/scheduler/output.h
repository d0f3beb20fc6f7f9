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
static Output launch_output;

static bool open_output(Output& output) {
  if (!output.stream) output.stream = open_memstream(&output.text, &output.size);
  return output.stream != nullptr;
}

EXPORT int __ck_printf(const char* format, ...) {
  Output& output = outputs[number_of(current) / WARP];
  if (!open_output(output)) return -1;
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
    if (open_output(launch_output)) fwrite(output.text, 1, output.size, launch_output.stream);
    free(output.text);
    output = {};
  }
  output_pending = false;
}

// Returns what the last launch printed, which stays valid until the next call.
EXPORT const char* __ck_take_output(size_t* size) {
  static char* taken;
  free(taken);
  if (launch_output.stream) fclose(launch_output.stream);
  taken = launch_output.text;
  *size = launch_output.size;
  launch_output = {};
  return taken;
}
