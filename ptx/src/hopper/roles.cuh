// How warpgroups that load and warpgroups that multiply divide the registers. `Team` in team.py does the same sums.
#pragma once
#include "hopper/instructions/sync.cuh"

namespace rc {

// `Loading` is what each loading thread keeps, if that is less than it starts with.
template <int Groups, int LoadingGroups, int Loading> struct Roles {
  static constexpr int kLoadingGroups = LoadingGroups, kThreads = (Groups + LoadingGroups) * kWarpgroup;
  static constexpr int kAtLaunch = 65536 / kThreads / 8 * 8;
  static constexpr int kMultiplying = (kAtLaunch * (Groups + LoadingGroups) - Loading * LoadingGroups) / Groups / 8 * 8;

  static_assert(kMultiplying <= 256 && Loading % 8 == 0, "the counts that setmaxnreg takes");

  RC_DEVICE static void become_producer() {
    if constexpr (Loading < kAtLaunch) setmaxnreg_dec<Loading>();
  }

  RC_DEVICE static void become_consumer() {
    if constexpr (Loading < kAtLaunch) setmaxnreg_inc<kMultiplying>();
  }
};

// A forward kernel that transposes has two warpgroups for it, which need more registers than one that issues TMA loads.
template <int Groups> using ForwardRoles = Roles<Groups, LOADS ? 2 : 1, LOADS == 0 ? 40 : LOADS == 32 ? 72 : 128>;

}  // namespace rc
