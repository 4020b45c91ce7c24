"""Where a job runs: the device, the engine and the partition of its rows."""
