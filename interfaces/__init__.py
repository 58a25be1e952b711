"""How people and programs reach the scheduler."""
