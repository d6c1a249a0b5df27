"""Writers of the generated scenes, one for each dataset format."""
