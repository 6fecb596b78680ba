"""The status on a commit: what each commit should show, and the job that has its host show that."""
