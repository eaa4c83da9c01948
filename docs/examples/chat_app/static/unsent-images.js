// The images of each unsent message. They are in IndexedDB, because one photo can exceed localStorage's quota.

const STORE_NAME = "unsent-images";
let databasePromise;

function openDatabase() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("chat");
    request.onupgradeneeded = () => request.result.createObjectStore(STORE_NAME);
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** Resolves with the result of `sendRequest(objectStore)` once its transaction has committed. */
async function runTransaction(mode, sendRequest) {
  const transaction = (await (databasePromise ??= openDatabase())).transaction(STORE_NAME, mode);
  const request = sendRequest(transaction.objectStore(STORE_NAME));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export async function loadImageUrls(key) {
  return (await runTransaction("readonly", (store) => store.get(key))) ?? [];
}

export function saveImageUrls(key, urls) {
  return runTransaction("readwrite", (store) => (urls.length ? store.put(urls, key) : store.delete(key)));
}
