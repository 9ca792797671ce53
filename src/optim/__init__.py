"""What each optimizer computes, and the engine that they share."""
