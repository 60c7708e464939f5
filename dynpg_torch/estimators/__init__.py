"""Where Q comes from: rollouts through frozen policies, critics and replay."""
