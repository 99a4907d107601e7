// One fold of narrow floats and their partial results. Compiled once for each such ELEMENT.
#include "mixed.cuh"

constexpr u32 THREADS = MIXED_A_BLOCK / MIXED_A_THREAD;

KERNEL(THREADS, 4) mixed(BY_VALUE Mixed move) { fold_mixed<ELEMENT, THREADS>(move, block_index() * MIXED_A_BLOCK); }
