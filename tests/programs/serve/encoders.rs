//! Embeddings from an encoder, and `/v1/rerank`.

use serde_json::{Value, json};

use super::{hello, serve};
use crate::support::{Run, Server, plateau};

fn serve_family(name: &str) -> Server {
    Server::start(plateau(&format!("serve --threads 1 --model synthetic:tiny-{name}")))
}

#[test]
fn an_encoder_embeds_and_says_why_it_does_nothing_else() {
    let server = serve_family("bert");
    let texts = Vec::from_iter((0..200).map(|number| format!("text {number}")));
    let all = server.post("/v1/embeddings", &json!({"input": texts}), 200);
    let alone = server.post("/v1/embeddings", &json!({"input": texts[150]}), 200);
    assert_eq!(all["data"][150]["embedding"], alone["data"][0]["embedding"]);

    let too_long = json!({"input": ["a", "! ".repeat(3000)]});
    server.refuses("/v1/embeddings", &too_long, 400, "2048 tokens. An input is too long");
    server.refuses("/v1/chat/completions", &json!({"messages": hello()}), 400, "is an encoder");
    server.refuses("/v1/rerank", &json!({"query": "a", "documents": ["b"]}), 400, "not a reranker");
    plateau("run --model synthetic:tiny-bert -p a").is_refused("is an encoder");
}

#[test]
fn documents_come_back_from_the_most_relevant_down() {
    let (server, documents) =
        (serve_family("bert-reranker"), json!(["one", {"text": "two </s>"}, "three", ""]));
    let rank = |more: Value| {
        let mut body = json!({"query": "a number", "documents": documents});
        body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        server.post("/v1/rerank", &body, 200)["results"].as_array().unwrap().clone()
    };
    let all = rank(json!({"return_documents": true}));
    assert!(
        all.len() == 4
            && all.is_sorted_by(|a, b| a["relevance_score"].as_f64() > b["relevance_score"].as_f64())
    );
    assert_eq!(all.iter().find(|result| result["index"] == 1).unwrap()["document"]["text"], "two </s>");
    assert_eq!(
        rank(json!({"top_n": 1})),
        [json!({"index": all[0]["index"], "relevance_score": all[0]["relevance_score"]})]
    );

    for (body, words) in [
        (json!({"documents": ["a"]}), "query is required"),
        (json!({"query": "a", "documents": []}), "has 0 items"),
        (json!({"query": "a", "documents": [1]}), "list of strings"),
        (json!({"query": "! ".repeat(600), "documents": ["! ".repeat(600)]}), "An input is too long"),
    ] {
        server.refuses("/v1/rerank", &body, 400, words);
    }
    server.refuses("/v1/embeddings", &json!({"input": "a"}), 400, "is a reranker");
    server.refuses("/v1/completions", &json!({"prompt": "a"}), 400, "is a reranker");
    serve("").refuses("/v1/rerank", &json!({"query": "a", "documents": ["b"]}), 400, "not a reranker");
}
