"""What an op is, and how it is routed, differentiated, batched and sharded."""
