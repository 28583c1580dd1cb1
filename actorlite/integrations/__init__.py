"""Connects actorlite to other libraries. Importing `actorlite` imports none of these."""
