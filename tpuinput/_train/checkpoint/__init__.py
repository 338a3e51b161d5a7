"""What a checkpoint says about its run, and what must not change when the run resumes."""
