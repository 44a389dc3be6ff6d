"""What a call computes, as a value: all that an operation gives, and all that planners and integrations need."""
