// Where a weight lies.
#pragma once
#include "direct/sizes.h"

namespace rc {

// In elements, within a group.
struct WeightPitches {
  int first, filter, channel, tap;

  RC_DEVICE explicit WeightPitches(const Shape& shape) {
    const int taps = shape.filter_d * shape.filter_h * shape.filter_w, inner = shape.flipped ? shape.k : shape.c;
    const int outer_pitch = inner * taps, inner_pitch = CHANNELS_LAST ? 1 : taps, tap_pitch = CHANNELS_LAST ? inner : 1;
    first = shape.flipped ? (taps - 1) * tap_pitch : 0, tap = shape.flipped ? -tap_pitch : tap_pitch;
    filter = shape.flipped ? inner_pitch : outer_pitch, channel = shape.flipped ? outer_pitch : inner_pitch;
  }

  // Of the first channel and tap of a group's filter.
  RC_DEVICE int of_filter(const Shape& shape, int group, int own) const {
    return group * shape.k * shape.c * shape.filter_d * shape.filter_h * shape.filter_w + own * filter + first;
  }
};

}  // namespace rc
