// cp.async.bulk, of contiguous bytes or through a tensor map, from global to shared memory. It copies at
// once, and its bytes stay BULK_IN_FLIGHT until the scheduler lands it on its mbarrier.
#pragma once

namespace bulk_copies {

void begin_block();
void end_block();

// Whether a copy was in flight.
bool land_oldest();

}  // namespace bulk_copies
