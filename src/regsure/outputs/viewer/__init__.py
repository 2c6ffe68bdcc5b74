"""The slice viewer that every report embeds: one script and its volumes, in the same offline file."""
