"""The training loop, and what it needs: plans, steps, batches, head fitting and evaluation."""
