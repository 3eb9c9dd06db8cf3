"""From a name to a prepared folder, and what that folder says about its model."""
