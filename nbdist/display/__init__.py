"""Views of what ranks say and where they sit."""
