// Starts the tracer in a process that is not Python's, by loading a Python into it. It needs neither CUDA's headers
// nor Python's. The NVIDIA driver calls InitializeInjection from cuInit; for HIP, this library is preloaded.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>

#define PYTHON(result, name, ...) ((result (*)(__VA_ARGS__))dlsym(RTLD_DEFAULT, #name))

static const char start[] =
    "exec('''import os\n"
    "home = os.environ['RAWCONV_TRACE_PATH'].split(':')[0]\n"
    "with open(home + '/rawconv/tracing/program/startup/rawconv_enter.py', 'rb') as file:\n"
    "    exec(compile(file.read(), file.name, 'exec'), {'__name__': 'rawconv.enter'})''', {})";

// For the summary, which would otherwise pass for that of a program with no launches.
static void say_untraced(void) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/remarks", getenv("RAWCONV_TRACE_FOLDER"));
  FILE *remarks = fopen(path, "a");
  if (!remarks) return;
  fputs("[\"note\", \"a native process was not traced: no shared libpython could be loaded\"]\n", remarks);
  fclose(remarks);
}

static int load_python(void) {
  const char *library = getenv("RAWCONV_TRACE_LIBPYTHON"), *executable = getenv("RAWCONV_TRACE_PYTHON");
  if (!PYTHON(int, Py_IsInitialized, void) && !(library && dlopen(library, RTLD_NOW | RTLD_GLOBAL))) {
    fprintf(stderr, "rawconv: process %d is not traced: it needs a shared libpython (%s)\n", getpid(),
            library ? dlerror() : "this Python has none");
    say_untraced();
    return 0;
  }
  // Python would set the locale, and LC_CTYPE in the environment too if that is "C".
  char *locale = strdup(setlocale(LC_CTYPE, NULL));
  int had_variable = getenv("LC_CTYPE") != NULL;
  wchar_t *program = PYTHON(wchar_t *, Py_DecodeLocale, const char *, size_t *)(executable, NULL);
  PYTHON(void, Py_SetProgramName, const wchar_t *)(program);
  PYTHON(void, Py_InitializeEx, int)(0);
  PYTHON(void *, PyEval_SaveThread, void)();
  setlocale(LC_CTYPE, locale);
  if (!had_variable) unsetenv("LC_CTYPE");
  free(locale);
  return 1;
}

int InitializeInjection(void) {
  const char *started = getenv("RAWCONV_TRACE_STARTED");
  int has_python = PYTHON(int, Py_IsInitialized, void) && PYTHON(int, Py_IsInitialized, void)();
  if (!getenv("RAWCONV_TRACE_FOLDER") || (has_python && started && atoi(started) == getpid())) return 1;
  if (!has_python && !load_python()) return 1;
  int state = PYTHON(int, PyGILState_Ensure, void)();
  PYTHON(int, PyRun_SimpleStringFlags, const char *, void *)(start, NULL);
  PYTHON(void, PyGILState_Release, int)(state);
  return 1;
}

__attribute__((constructor)) static void start_if_linked_to_hip(void) {
  if (dlsym(RTLD_DEFAULT, "hipRegisterTracerCallback") && !PYTHON(int, Py_IsInitialized, void)) InitializeInjection();
}
