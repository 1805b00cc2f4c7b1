"""Training that resumes, folders that hold one run, and the report."""
