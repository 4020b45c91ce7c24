"""From what users give to arrays that engines read, or to a message that names the cause."""
