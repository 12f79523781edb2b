"""What a checkpoint holds, found out without torch and without unpickling."""
