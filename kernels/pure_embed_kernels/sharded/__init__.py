"""A back end for tables that lie across ranks. It routes ids to the shards, where the device's own kernels run."""
