"""What several agents share: layers, heads, the RSSM, distributions and the parts of losses."""
