// The direct algorithm: every element is read once from each source and written once to each target.
#pragma once
#include "barrier.cuh"
#include "move.cuh"

DEVICE Move<Words> move_of(const Call& call, u64 tile) {
  const Words row = find_rows(call, 1, tile);
  const u64 offset = tile * call.tile_bytes, left = row[BYTES] - offset;
  return {row + PLACES, row + PLACES + call.first_target, call.sources, call.targets, offset,
          u32(left < call.tile_bytes ? left : call.tile_bytes), u32(row[DETAIL]),
          call.op, call.op == AVG, {call.divisor, call.reciprocal}, call.scales != 0, call.scale};
}
