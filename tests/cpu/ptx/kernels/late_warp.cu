// One thread releases a stage for its warpgroup, as in CUTLASS, while another warp of it comes late to the wgmma.
#include "../../gallery/gallery.h"

extern "C" __global__ void late_warp(float* y) {
  __shared__ alignas(128) float s[512];
  __shared__ Barrier asked, answered, empty;
  for (int k = t; k < 512; k += 256) s[k] = 1;
  asked.start(1), answered.start(1), empty.start(1);
  if (t >= 128) {
    asked.wait(0);
    if (t == 128) answered.arrive();
    empty.wait(0);
    s[t - 128] = 0;
    return;
  }
  if (t == 0) asked.arrive();
  if (t < 32) answered.wait(0);
  float d[4] = {};
  asm volatile(
      "wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32 {%0, %1, %2, %3}, %4, %4, 1, 1, 1;"
      "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "l"(shared_address(s) >> 4 | 8ull << 16 | 16ull << 32)
      : "memory");
  if (t == 32) empty.arrive();
  y[i] = d[0] + d[1] + d[2] + d[3];
}
