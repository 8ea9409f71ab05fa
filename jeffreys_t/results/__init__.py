"""From a posterior to answers: a module for each kind, behind a thin `Fit`."""
