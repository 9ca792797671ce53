"""The step inside the backward pass: `step_in_backward`."""
