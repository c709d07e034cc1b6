"""The dashboard's server: authentication, HTTP routes, and the background computation of the open study."""
