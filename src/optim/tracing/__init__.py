"""What is traced around every rule: gradient clipping and master weights."""
