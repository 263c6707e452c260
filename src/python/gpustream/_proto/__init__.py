"""What configs and graphs share: schemas, text format and locating its faults."""
