"""Several machines, on Ray Serve: ingress -> replica -> the ordinary server, as a child."""
