"""Everything that runs outside a training process: planning, queuing, supervising and recording."""
