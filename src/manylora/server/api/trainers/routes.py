"""All the routes of this package."""

from manylora.server.api.trainers import generate, pausing, probes, sleeping, weights

ROUTES = [*generate.ROUTES, *pausing.ROUTES, *weights.ROUTES, *probes.ROUTES, *sleeping.ROUTES]
