"""Where the time of a step goes, and what slows it down."""
