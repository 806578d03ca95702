// Prints, as JSON, the embeddings that transformers.js gives: node embed.mjs FOLDER TEXT...
import { pipeline } from "@huggingface/transformers";

const [folder, ...texts] = process.argv.slice(2);
const extract = await pipeline("feature-extraction", folder);
const embeddings = await extract(texts, { pooling: "mean", normalize: true });
console.log(JSON.stringify(embeddings.tolist()));
