"""What comes before and after the kernel of rows in a problem that has indexed views."""
