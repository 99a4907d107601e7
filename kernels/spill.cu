// Writes a piece of a large table to device memory. The words travel in the launch itself, so there is no
// host buffer to keep alive and nothing waits for the stream.
#include "abi.cuh"

KERNEL(256, 1) spill(BY_VALUE Spill piece) {
  for (u32 i = thread_index(); i < piece.count; i += thread_count()) store(piece.address + i * 8, piece.words[i]);
}
