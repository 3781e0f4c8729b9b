"""Where things lie in a state's counters: the step, the seed, and then the faults of each feature."""

STEP, SEED, FAULTS = range(3)
# Counted from the start of a feature's faults.
BAD_IDS, WORST_ID, BAD_OFFSETS, FAULTS_WIDTH = range(4)
