"""The devices and ranks of a job: sharding, precision, attention and random draws."""
