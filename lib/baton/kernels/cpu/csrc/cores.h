// This process's part of a machine's cores, from the table that utils/core_table.py describes.
#pragma once

#include <cstdint>

namespace baton {

// Call it before any job runs. The table must stay mapped. A worker's ranks divide its threads evenly.
void join_core_table(void* table, int worker, int ranks);

// The threads that this process may always run. Without a table there is no limit.
int own_threads();

// Its own threads, and its part of those that other workers leave idle at this time.
int allowed_threads(std::int64_t nanoseconds);

// Counts time in which a borrowed core ran this process's tasks.
void count_borrowed(std::int64_t nanoseconds);

// The clock of the table, which is the same in all processes.
std::int64_t monotonic_nanoseconds();

}  // namespace baton
