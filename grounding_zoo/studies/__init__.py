"""Ablation studies and paper reproductions: plans, runs, resumes and reports groups of jobs."""
