$about
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { unsigned x, y, z; } Dim;

$driver

static const char *objects[][$most_objects] = {  // for each module, its builds: the first that loads is used
$objects
};
static Module modules[sizeof objects / sizeof *objects];

enum { REGIONS = $region_count };
static struct Region {
  const char *name, *before, *after;
  size_t size, misalignment;
  uint64_t then;  // where it lay, if it may hold pointers
  int module;
  const char *variable;
  uint64_t now;
} regions[REGIONS + 1] = {
$regions
};

static unsigned char *read_file(const char *name) {
  FILE *file = fopen(name, "rb");
  if (!file) perror(name), exit(2);
  fseek(file, 0, SEEK_END);
  size_t size = ftell(file);
  unsigned char *data = calloc(size + 1, 1);
  rewind(file);
  if (!data || fread(data, 1, size, file) != size) perror(name), exit(2);
  fclose(file);
  return data;
}

// A region's bytes, with the pointers among them moved to where the regions lie now.
static unsigned char *contents(const struct Region *region, const char *name) {
  unsigned char *data = read_file(name);
  for (size_t at = -region->then % 8; region->then && at + 8 <= region->size; at += 8) {
    uint64_t word, moved;
    memcpy(&word, data + at, 8);
    for (const struct Region *to = regions; word >> 32 && to < regions + REGIONS; to++) {
      if (word - to->then > to->size) continue;
      moved = word - to->then + to->now;
      memcpy(data + at, &moved, 8);
      if (word - to->then < to->size) break;
    }
  }
  return data;
}

static inline void point(unsigned char *slot, int region, uint64_t offset) {
  uint64_t address = regions[region].now + offset;
  memcpy(slot, &address, 8);
}

int main(void) {
  start();
  for (size_t m = 0; m < sizeof objects / sizeof *objects; m++) {
    const char **name = objects[m];
    while (name[1] && load(&modules[m], read_file(*name))) name++;
    if (!name[1]) CHECK(load(&modules[m], read_file(*name)));
  }
  for (struct Region *r = regions; r < regions + REGIONS; r++)
    r->now = r->variable ? variable(modules[r->module], r->variable) : allocate(r->size + 256) + r->misalignment;
  for (struct Region *r = regions; r < regions + REGIONS; r++) {
    unsigned char *data = contents(r, r->before);
    upload(r->now, data, r->size);
    free(data);
  }

$launches
  wait_for_device();

  int failed = 0;
  for (struct Region *r = regions; r < regions + REGIONS && r->after; r++) {
    unsigned char *expected = contents(r, r->after), *got = malloc(r->size + 1);
    download(got, r->now, r->size);
    size_t wrong = 0, first = 0;
    for (size_t at = r->size; at--;)
      if (got[at] != expected[at]) wrong++, first = at;
    if (wrong) failed = printf("%s: %zu of %zu bytes differ, the first at %zu\n", r->name, wrong, r->size, first);
    free(expected), free(got);
  }
  puts(failed ? "FAILED" : regions->after ? "passed" : "ran with no fault");
  return failed != 0;
}
