"""OmegaConf remembers each node's flags, and what its parser of interpolations has worked out."""

from specjit._ground.integrations import Integration

_GRAMMAR = "omegaconf.grammar.gen.OmegaConfGrammar"

INTEGRATION = Integration(
    has_orderless_sets=True,
    holds_users_data=True,
    cache_attributes=["_flags_cache"],
    caches=[
        f"{_GRAMMAR}Lexer.OmegaConfGrammarLexer.atn",
        f"{_GRAMMAR}Lexer.OmegaConfGrammarLexer.decisionsToDFA",
        f"{_GRAMMAR}Parser.OmegaConfGrammarParser.atn",
        f"{_GRAMMAR}Parser.OmegaConfGrammarParser.decisionsToDFA",
        f"{_GRAMMAR}Parser.OmegaConfGrammarParser.sharedContextCache",
        "omegaconf.grammar_parser._grammar_cache",
    ],
)
