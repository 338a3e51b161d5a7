"""Histories: each row's earlier events, cut from a store that holds each event once."""
