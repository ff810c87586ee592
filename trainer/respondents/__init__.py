"""Models that answer conversations for us: a teacher, a judge, or one behind an endpoint."""
