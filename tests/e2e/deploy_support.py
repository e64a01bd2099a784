"""Shared by the tests of deploy/ and of monitoring."""

import pytest

from stack import ROOT, Unavailable

DEPLOY = ROOT / "deploy"


def require_tool(find_tool):
    """Return the path from a stack.tools function, or skip the test if the tool is unavailable."""
    try:
        return find_tool()
    except Unavailable as reason:
        pytest.skip(str(reason))
