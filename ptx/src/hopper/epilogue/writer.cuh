// The Writer that takes a warpgroup's sums to the output, by STORE_BYTES.
//
// L2 takes a sector of 32 bytes that one instruction writes only in part at a third of the rate of a whole one. So with
// STORE_BYTES of 32, a Writer lines its instructions up with the sectors, wherever those fall in the output.
#pragma once
#ifndef PAIRS
#define PAIRS 0
#endif

#if STORE_BYTES == 32 && PLANAR
#include "hopper/epilogue/store_runs.cuh"
#elif STORE_BYTES == 32
#include "hopper/epilogue/store_flat.cuh"
#elif PAIRS
#include "hopper/epilogue/store_pairs.cuh"
#else
#include "hopper/epilogue/store.cuh"
#endif
