"""One formula over many arrays, in a few launches."""
